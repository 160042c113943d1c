"""Multipart bodies. A form's texts become JSON fields, so that the gateway reads them like any others."""

import io
from typing import NamedTuple

import urllib3
from msgspec import Raw
from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.formparser import MultiPartParser
from werkzeug.http import parse_options_header

from jan_api.conversation import Json
from jan_api.errors import FieldError, GatewayError
from jan_api.wire import Fields, encode, read_value

_MAX_PARTS = 1000
_BOOLEANS = {"true": b"true", "false": b"false"}


class Upload(NamedTuple):
    field: str
    filename: str
    data: bytes
    content_type: str


def read_form(body: bytes, content_type: str) -> tuple[Fields, list[Upload]]:
    """A field that comes more than once becomes an array."""
    kind, options = parse_options_header(content_type)
    if kind.lower() != "multipart/form-data" or not options.get("boundary"):
        raise GatewayError(400, "This route takes multipart/form-data, with the sound in the field `file`.")
    # Left to itself, Werkzeug would put a large file on the disk.
    parser = MultiPartParser(lambda *_, **__: io.BytesIO(), max_form_parts=_MAX_PARTS)
    try:
        texts, files = parser.parse(io.BytesIO(body), options["boundary"].encode("latin-1"), len(body))
    except RequestEntityTooLarge:
        raise GatewayError(413, f"The form has over {_MAX_PARTS:,} parts; send fewer.") from None
    except ValueError:
        raise GatewayError(400, "The request body is not a valid multipart form.") from None
    fields = {name: Raw(encode(it if len(it) > 1 else it[0])) for name, it in texts.lists() if name}
    if (stream := texts.get("stream", "").lower()) in _BOOLEANS:
        fields["stream"] = Raw(_BOOLEANS[stream])
    uploads = [
        Upload(
            name or "", file.filename or "", file.getvalue(), file.content_type or "application/octet-stream"
        )
        for name, file in files.items(multi=True)
    ]
    # An upstream might take it for the model's name, which the key's rights would not have been asked about.
    if any(upload.field.casefold().startswith("model") for upload in uploads):
        raise FieldError("model", "must be a text field, and not a file")
    return fields, uploads


def write_form(fields: Json, uploads: list[Upload]) -> tuple[bytes, str]:
    """The body and its content type."""
    parts: list[tuple[str, str | tuple[str, bytes, str]]] = []
    for name, field in fields.items():
        value = read_value(name, field) if isinstance(field, Raw) else field
        for item in value if isinstance(value, list) else [value]:
            parts.append((name, item if isinstance(item, str) else encode(item).decode()))
    parts += [(it.field, (it.filename, it.data, it.content_type)) for it in uploads]
    return urllib3.encode_multipart_formdata(parts)
