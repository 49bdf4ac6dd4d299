"""mop.toml, from bytes to checked values. Light modules here serve commands that only need to find MOP."""
