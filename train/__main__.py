"""`python -m bed_train`, which is what `torchrun -m` starts."""

from bed_train.cli import main

raise SystemExit(main())
