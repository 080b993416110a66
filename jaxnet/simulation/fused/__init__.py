"""Many fixed steps inside one GPU kernel, with each trial's state in registers."""
