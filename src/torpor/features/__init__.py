"""Every `Feature` subclass that these modules define is made when the daemon starts."""
