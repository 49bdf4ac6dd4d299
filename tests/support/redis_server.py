import shutil
import subprocess
import tempfile

import redis

from support import PATIENCE, free_port, need_program, until


class RedisServer:
    """Private, and on loopback. It keeps its data over `stop` and `start`."""

    password = "redis-hunter2"

    def __init__(self):
        self._program = need_program("redis-server")
        self._folder, self.port = tempfile.mkdtemp(), free_port()
        self.url = f"redis://:{self.password}@127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url, retry=None)
        self.process = None

    def config(self, name="shop"):
        return f'name = "{name}"\nbus.url = "{self.url}"\n'

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--requirepass", self.password]
        command = [self._program, *options, "--save", "3600 1"]
        self.process = subprocess.Popen(command, cwd=self._folder, stdout=subprocess.DEVNULL)
        until(self._answers, "Redis to start")
        return self

    def stop(self):
        self.process.terminate()
        self.process.wait(PATIENCE)

    def close(self):
        self.client.close()
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self._folder)

    def _answers(self):
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False
