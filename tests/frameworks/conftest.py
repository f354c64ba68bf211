"""Prints a table of each framework job's peak and time, at the end of the tests."""


def pytest_terminal_summary(terminalreporter):
    """Prints the figures that docs/frameworks.md gives."""
    terminalreporter.write_line("| Job | Versions | Steps | Peak, GiB | Seconds | CPU seconds |")
    for report in terminalreporter.stats.get("passed", []):
        for _, result in report.user_properties:
            terminalreporter.write_line(result)
