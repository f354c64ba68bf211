"""The code of our own process: it launches the job and reports. It never imports torch."""
