EXTENSION = pg_tandem
MODULE_big = pg_tandem

# The scripts of released versions are frozen in updates/.  The others are joined from parts.
DATA = updates/pg_tandem--0.1.sql
DATA_built = pg_tandem--0.2.sql pg_tandem--0.1--0.2.sql

# A folder includes only those before it, and its SQL is installed after theirs.
FOLDERS = base node plan route job apply schema compare copy \
	stream/common stream/fence stream/follow stream/job stream/worker stream/launcher \
	stream/commands stream/cutover guard
in_folders = $(foreach folder,$(FOLDERS),$(sort $(wildcard src/$(folder)/$(1))))

SOURCES = $(call in_folders,*.c) src/pg_tandem.c
HEADER_FILES = $(call in_folders,*.h)
OBJS = $(SOURCES:.c=.o)

REGRESS = $(sort $(basename $(notdir $(wildcard sql/*.sql))))
REGRESS_OPTS = --encoding=UTF8 --no-locale
EXTRA_CLEAN = build

PG_CPPFLAGS = -Isrc -I$(libpq_srcdir)
SHLIB_LINK_INTERNAL = $(libpq)
SHLIB_LINK = -Wl,--version-script=src/exports.map

# Nothing here gains from JIT inlining, and bitcode would need clang to build.
override with_llvm = no

# Each of these is a script in tools/.  They install PostgreSQL if it is
# missing, so they must not depend on PGXS being there.
TOOLS = test quicktest memcheck soak fuzz deb lint format demo bench

ifneq ($(filter-out $(TOOLS),$(or $(MAKECMDGOALS),all)),)
PG_CONFIG ?= pg_config
PGXS := $(shell $(PG_CONFIG) --pgxs)
include $(PGXS)
endif

$(OBJS): $(HEADER_FILES)
$(shlib): src/exports.map

pg_tandem--0.2.sql: $(call in_folders,*.sql) src/metrics.sql src/privileges.sql src/monitor.sql
pg_tandem--0.1--0.2.sql: $(patsubst %,updates/0.1--0.2/%.sql,base route job) \
	src/schema/schema.sql $(patsubst %,updates/0.1--0.2/%.sql,compare copy stream) \
	src/stream/common/switchover.sql src/stream/fence/fence.sql \
	src/stream/follow/schema_changes.sql src/stream/commands/unfence.sql \
	src/stream/cutover/switchover.sql updates/0.1--0.2/guard.sql \
	updates/0.1--0.2/shared_tables.sql src/metrics.sql \
	src/privileges.sql updates/0.1--0.2/grants.sql

$(DATA_built):
	cat $^ > $@

# A conninfo is data: make must neither expand it nor pass it on in MAKEFLAGS.
override SOURCE := $(value SOURCE)
ifneq ($(SOURCE),)
export SOURCE
MAKEOVERRIDES =
endif

.PHONY: $(TOOLS)
$(TOOLS):
	@tools/$@
