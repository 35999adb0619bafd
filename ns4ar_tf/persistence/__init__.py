"""Everything that is stored: schemas, migrations, manifests and atomic commits."""
