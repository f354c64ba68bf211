"""Our own jobs, launched like anyone's."""
