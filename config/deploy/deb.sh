#!/bin/sh
# deb.sh FOLDER VERSION - packs what is installed in FOLDER/debian/moed into a .deb beside FOLDER.
set -eu
umask 022
root=$1/debian/moed
architecture=$(dpkg --print-architecture)

install -D -m 644 LICENSE "$root/usr/share/doc/moed/copyright"
gzip -9n <CHANGELOG.md >"$root/usr/share/doc/moed/changelog.gz"
gzip -9n "$root/usr/share/man/man1/moed.1"
rm "$root/usr/share/man/man1/moed-load.1"
ln -s moed.1.gz "$root/usr/share/man/man1/moed-load.1.gz"
strip "$root"/usr/bin/*
strip --strip-unneeded "$root"/usr/lib/*/libmoed.so.0

mkdir "$root/DEBIAN"
echo "activate-noawait ldconfig" >"$root/DEBIAN/triggers"
echo "libmoed 0 moed (>= $2)" >"$root/DEBIAN/shlibs"
touch "$1/debian/control" # dpkg-shlibdeps looks for one
depends=$(cd "$1" && dpkg-shlibdeps -O debian/moed/usr/bin/* debian/moed/usr/lib/*/libmoed.so.0)
cat >"$root/DEBIAN/control" <<END
Package: moed
Version: $2
Architecture: $architecture
Maintainer: The moed authors
Installed-Size: $(du -sk "$root/usr" | cut -f 1)
Depends: ${depends#*=}
Section: science
Priority: optional
Description: server for the mixture-of-experts layers of language models
 moed holds a model's experts in CPU memory and runs them on token vectors
 sent over HTTP. moed-load tests a running daemon under load. libmoed, with its
 header moed.h, runs the same layers inside another program.
END
dpkg-deb --root-owner-group --build "$root" "$1/../moed_$2_$architecture.deb"
