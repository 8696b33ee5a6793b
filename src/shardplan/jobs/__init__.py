"""What the commands run on ranks, and how those ranks are started."""
