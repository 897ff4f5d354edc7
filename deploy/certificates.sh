#!/bin/sh
# Make ca.pem, cert.pem and key.pem for one cluster, in a new folder. They last a year.
# Whoever holds key.pem can run code on the cluster. The authority's own key is thrown away.
set -eu
umask 077
mkdir "${1:?Name a new folder.}"
cd "$1"
trap 'rm -f ca.key' EXIT
make_one() {
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 365 "$@"
}
make_one -subj /CN=mapper-authority -addext keyUsage=critical,keyCertSign -keyout ca.key -out ca.pem
make_one -subj /CN=mapper -addext basicConstraints=CA:FALSE -CA ca.pem -CAkey ca.key -keyout key.pem -out cert.pem
