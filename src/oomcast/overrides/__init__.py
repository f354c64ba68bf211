"""Changes a job's settings from outside."""
