"""A grid of jobs that resumes, and that spreads over devices and machines."""
