"""Where a job can run. Each target renders the same job description."""
