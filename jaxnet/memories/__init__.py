"""Binary memories, their patterns and storage rules, and `recall`."""
