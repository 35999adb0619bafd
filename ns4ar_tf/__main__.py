import sys
from pathlib import Path

# `python -m` searches the working directory first, where a user's random.py would shadow Python's.
if Path(sys.path[0]) == Path.cwd() != Path(__file__).parents[1]:
    del sys.path[0]

from ns4ar_tf.cli.main import main

sys.exit(main())
