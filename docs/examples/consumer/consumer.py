"""Follows a growing file, a line in each cycle, and resumes where it was after any crash."""

import mop


class Consumer(mop.Worker):
    def initialize(self):
        self.path = self.settings["file"]
        self.offset = self.store.get_offset(self.path, partition=0, default=0)
        self.log.info("resuming at byte %d", self.offset)

    def do_work(self):
        with open(self.path, "rb") as file:
            file.seek(self.offset)
            line = file.readline()
        if not line.endswith(b"\n"):  # the end of the file, or a line that is still being written
            return
        self.log.info("shipped %s", line.decode().strip())
        # Saved after the work, so a crash between the two repeats this line and never skips it.
        self.store.save_offset(self.path, 0, self.offset + len(line))
        self.offset += len(line)
