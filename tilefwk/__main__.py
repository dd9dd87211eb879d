"""`python -m tilefwk`, for where the `tilefwk` command is not on the path."""

from tilefwk.cli import main

raise SystemExit(main())
