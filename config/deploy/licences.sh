#!/bin/sh
# licences.sh FOLDER - gives an unpacked wheel the licence of each library that auditwheel has put
# into it, and a list of their sources. Both come from the Debian packages that own the libraries.
set -eu
licences=$(echo "$1"/*.dist-info)/licenses

mkdir -p "$licences"
cp -RL /usr/share/common-licenses "$licences" # the packages' own files refer to these texts
cat >"$licences/LIBRARIES" <<END
The libraries in moed.libs/ are from $(sed -n 's/^PRETTY_NAME=//p' /etc/os-release), with only their names
and search paths changed. Each line has a library, its package, and that package's source and version.
The folder named after the package has its licence. "apt-get source NAME=VERSION" gets its source.

END

for path in "$1"/moed.libs/*; do
    library=${path##*/}
    original=$(echo "$library" | sed 's/-[0-9a-f]\{8\}\././') # auditwheel adds a hash
    package=$(dpkg-query --search "*/$(uname -m)-linux-gnu/$original" | sed 's/: .*//; q')
    if [ -z "$package" ]; then
        echo "No Debian package owns $original, so the wheel would lack its licence." >&2
        exit 1
    fi
    install -D -m 644 "/usr/share/doc/${package%:*}/copyright" "$licences/${package%:*}/copyright"
    dpkg-query --show --showformat "$library \${Package} \${source:Package}=\${source:Version}\n" \
        "$package" >>"$licences/LIBRARIES"
done
