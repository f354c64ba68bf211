"""One page that works offline, for a forecast, a run, a scan or an explanation."""
