"""What stands between this machine and a long job, and what to do about it."""
