"""Where models live and how to reach them: catalog, quirks, failover, transport."""
