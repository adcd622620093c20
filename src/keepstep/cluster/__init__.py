"""What the scheduler tells a job: signals and deadlines. Internal."""
