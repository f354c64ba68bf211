"""The capture is the versioned file in which a job is recorded. Every report is made from it."""
