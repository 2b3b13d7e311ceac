"""Tables as people save them, for the recipes and for summary reports. No torch, and no Lightning."""
