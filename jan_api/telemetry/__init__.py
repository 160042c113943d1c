"""What is kept about each call: a log line, a usage row, metrics."""
