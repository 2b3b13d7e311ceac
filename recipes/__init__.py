"""Ready-made private training runs. Each folder holds a model, a data module and one or more YAML configs.

The files beside those folders are shared between the recipes. They all use only the library's public names, so a copy
of this package keeps working.

Keep this file free of imports: `lightning-dp list` reads the folder without loading torch.
"""
