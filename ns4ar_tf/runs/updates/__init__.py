"""Changes to a finished run: new events, the catalogue, removals, versions and rollback."""
