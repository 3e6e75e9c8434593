"""The tools that apply what the suite knows to a user's own run.

`doctor` watches a training script and names the faulty line. `audit` judges whether a model is safe
in 16 bits. `explain` reads an error or a log, and `checkpoints` reads a saved checkpoint for
`ampsuite inspect`; neither of those two imports torch. All name their findings by the ids in
`ampsuite.causes`, and `formatting` prints a finding the same way for each.

The doctor and the audit run in the user's environment, so they import only torch and the standard
library, and not each other. The suite itself never imports this package.
"""
