"""From other tools' job formats to a job file."""
