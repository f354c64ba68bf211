"""Renders a forecast, a run, a scan or an explanation as one HTML page that works offline."""
