from support import free_port


def start_with_admin(app, config, code, **options):
    """On a port of its own, which is then `app.port`, and with a stored token, `app.token`."""
    app.port = free_port()
    app.start(f'admin.listen = "127.0.0.1:{app.port}"\n{config}', code, **options)
    app.token = (app.folder / ".mop/admin.token").read_text()
