"""Reading the files that have changed."""

import hashlib
import os

from msgspec import Struct
from msgspec.structs import replace

from treadle.core.logs import log_bug
from treadle.core.tasks import in_daemon_thread
from treadle.core.text import shorten, well_formed
from treadle.core.tool import ToolError
from treadle.knowledge.documents.chunking import Cutter
from treadle.knowledge.documents.reading import MAX_BYTES, content_of, type_of
from treadle.knowledge.documents.scanning import signature_of
from treadle.spec.problems import SpecError
from treadle.store.documents.catalogue import Document
from treadle.store.documents.holder import Holder, Row, rows_of
from treadle.tools.documents.process import Parsers
from treadle.tools.files.folder import Folder

_PROBLEM_CHARACTERS = 500


class Intake(Struct, frozen=True):
    folder: Folder
    cutter: Cutter
    parsers: Parsers

    async def read(
        self, old: Document, signature: str, holder: Holder
    ) -> tuple[Document, list[Row]] | None:
        """What to keep of the file, with any new passages. None if it has changed again."""
        seen, kind = replace(old, signature=signature, problem="", line=0), type_of(old.path)
        try:
            data, digest, after = await in_daemon_thread(lambda: self._bytes(old.path, kind))
            if after != signature:
                return None
            if digest == old.digest:
                return seen, []
            content = await content_of(kind, data, self.cutter, self.parsers)
        except SpecError as error:
            why, line = error.problems[0].message, error.problems[0].place.line
        except ToolError as error:
            why, line = str(error), 0
        except OSError as error:
            why, line = f"it cannot be read: {error.strerror}.", 0
        except Exception as error:  # which must not cost the other files
            log_bug("reading a document failed", error)
            why, line = "a bug in Treadle kept it from being read. See its log.", 0
        else:
            version = await holder.new_version() if content.chunks else 0
            rows = await in_daemon_thread(lambda: rows_of(version, content.chunks))
            note = shorten(content.note, _PROBLEM_CHARACTERS)
            good = Document(old.path, signature, "", 0, digest, version, len(rows), note)
            return replace(good, metadata=content.metadata), rows
        return replace(seen, problem=shorten(well_formed(why), _PROBLEM_CHARACTERS), line=line), []

    def _bytes(self, path: str, kind: str) -> tuple[bytes, str, str]:
        data = self.folder.read(path, MAX_BYTES[kind])
        after = signature_of(os.stat(self.folder.path / path))
        return data, hashlib.sha256(data).hexdigest(), after
