"""From a job file to the job description that a supervisor runs."""
