"""One call from request to answer, built from the packages below this one."""
