# Installing and packaging. docs/deployment.md and docs/cluster.md describe the files in this folder.

PREFIX     ?= /usr/local
BINDIR     ?= $(PREFIX)/bin
LIBDIR     ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
MANDIR     ?= $(PREFIX)/share/man/man1
UNITDIR    ?= $(PREFIX)/lib/systemd/system
VERSION     = $(lastword $(shell $(BUILD)/moed --version))

$(BUILD)/moed.1: config/deploy/manual.awk config/deploy/moed.1.in $(PROGRAMS)
	awk -v build=$(BUILD) -v version=$(VERSION) -f $< config/deploy/moed.1.in >$@

# The dynamic linker finds a library in /usr/local/lib only through its cache. Only root can refresh
# that cache, and an installation into DESTDIR must leave it alone.
refresh_loader = $(if $(DESTDIR),,[ "$$(id -u)" != 0 ] || /sbin/ldconfig)

install: all $(BUILD)/moed.1 ## Install under PREFIX (/usr/local), within DESTDIR
	install -D -m 755 -t "$(DESTDIR)$(BINDIR)" $(PROGRAMS)
	install -D -m 644 -t "$(DESTDIR)$(MANDIR)" $(BUILD)/moed.1
	ln -sf moed.1 "$(DESTDIR)$(MANDIR)/moed-load.1"
	sed 's|@BINDIR@|$(BINDIR)|' config/deploy/moed.service | \
	    install -D -m 644 /dev/stdin "$(DESTDIR)$(UNITDIR)/moed.service"
	install -D -m 644 -t "$(DESTDIR)$(INCLUDEDIR)" experts/moed.h
	install -D -m 644 -t "$(DESTDIR)$(LIBDIR)" $(BUILD)/$(SONAME)
	ln -sf $(SONAME) "$(DESTDIR)$(LIBDIR)/libmoed.so"
	sed 's|@LIBDIR@|$(LIBDIR)|; s|@INCLUDEDIR@|$(INCLUDEDIR)|; s|@VERSION@|$(VERSION)|' \
	    config/deploy/moed.pc.in | install -D -m 644 /dev/stdin "$(DESTDIR)$(LIBDIR)/pkgconfig/moed.pc"
	$(refresh_loader)
	echo "Installed moed and moed-load in $(DESTDIR)$(BINDIR), and libmoed in $(DESTDIR)$(LIBDIR)."

uninstall: ## Remove what was installed
	rm -f $(foreach name,moed moed-load,"$(DESTDIR)$(BINDIR)/$(name)" "$(DESTDIR)$(MANDIR)/$(name).1") \
	    $(foreach name,$(SONAME) libmoed.so pkgconfig/moed.pc,"$(DESTDIR)$(LIBDIR)/$(name)") \
	    "$(DESTDIR)$(INCLUDEDIR)/moed.h" "$(DESTDIR)$(UNITDIR)/moed.service"
	$(refresh_loader)

deb: all $(BUILD)/moed.1 ## Build a Debian package
	$(REQUIRE) dpkg-dev
	rm -rf $(BUILD)/deb
	$(MAKE) install PREFIX=/usr LIBDIR=/usr/lib/$$(dpkg-architecture -q DEB_HOST_MULTIARCH) \
	    DESTDIR=$(BUILD)/deb/debian/moed >/dev/null
	config/deploy/deb.sh $(BUILD)/deb $(VERSION)

# The tests in tests/deploy/. Each target is one file there.
DEPLOY_TESTS := test-install test-manifests test-cluster test-container
pytest_deploy = MOED_BUILD=$(BUILD) $(VENV)/bin/pytest -q tests/deploy/$(subst -,_,$@).py

$(DEPLOY_TESTS): $(PROGRAMS) $(VENV)/bin/uv

test-install: deb wheel ## Test make install, the Debian package and the wheel
	$(REQUIRE) git g++ mandoc systemd
	$(PIP_INSTALL) pytest hatchling
	$(pytest_deploy)

test-manifests: ## Validate the Compose file and the Kubernetes manifests
	$(REQUIRE) docker-compose haproxy
	$(PIP_INSTALL) pytest kubernetes-validate
	$(pytest_deploy)

test-cluster: ## Test two shards of two replicas behind HAProxy
	$(REQUIRE) haproxy
	$(PIP_INSTALL) pytest --editable 'python[transformers]'
	$(pytest_deploy)

test-container: deb ## Build the image with Buildah and run it; needs root
	$(REQUIRE) buildah debootstrap
	$(PIP_INSTALL) pytest
	$(pytest_deploy)

.PHONY: install uninstall deb $(DEPLOY_TESTS)
