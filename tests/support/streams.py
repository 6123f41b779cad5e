"""A file object that counts what is read from it."""

import io


class CountingFile(io.RawIOBase):
    def __init__(self, data):
        self._file, self.bytes_read = io.BytesIO(data), 0

    def readable(self):
        return True

    def seekable(self):
        return True

    def seek(self, *args):
        return self._file.seek(*args)

    def readinto(self, out):
        count = self._file.readinto(out)
        self.bytes_read += count
        return count
