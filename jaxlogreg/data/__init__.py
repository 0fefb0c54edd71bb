"""Where rows are stored and how a pass visits them, with a file for each placement."""
