"""A self-signed certificate for this machine."""

import subprocess


def make_certificate(folder):
    """The paths of the certificate and of its key."""
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext"
    names = "subjectAltName=IP:127.0.0.1,DNS:models.invalid"
    subprocess.run(
        [*command.split(), names, "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    return certificate, key
