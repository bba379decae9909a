"""An evaluation as one HTML page that needs no other file and runs no script."""
