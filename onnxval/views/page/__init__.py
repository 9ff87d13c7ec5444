"""The parts of the HTML page: its templates, style and script, and the geometry of its figures."""
