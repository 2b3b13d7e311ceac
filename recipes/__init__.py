"""Ready-made private training runs. Each folder holds a model, a data module and one or more YAML configs.

Keep this file free of imports: `lightning-dp list` reads the folder without loading torch.
"""
