"""The built-in worker `admin`: probes, metrics, the API and the dashboard."""
