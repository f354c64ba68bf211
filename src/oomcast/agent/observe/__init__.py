"""Follows a job's steps, batches and set-up. It works the same on a virtual and on a real GPU."""
