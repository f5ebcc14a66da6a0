# Test that a stream notices every kind of change in the source's definitions, and that it makes no
# pass for maintenance or for objects that it does not carry.  Each change is made by itself, since
# a pass for one would carry the others too.

use strict;
use warnings;

use PostgreSQL::Test::Utils qw(slurp_file);
use Test::More;

use TandemTest;
use TandemTest::Definitions qw(dump_differences);
use TandemTest::Jobs        qw(new_target);
use TandemTest::Streams     qw(new_host catch_up);

my $cluster = new_cluster(
	'main',
	wal_level => 'logical',
	autovacuum => 'off',
	log_min_messages => 'debug1');
my $host = new_host($cluster, 'host',
	'CREATE ROLE app_owner; CREATE ROLE app_user; CREATE ROLE app_reader;');
my $source = new_target($host, $cluster, 'source')->run_files('t/schema/data/app.sql');
my $target = new_target($host, $cluster, 'target');

# An IN list of varchars is printed differently once it is restored, so the dumps would differ.
$source->query(<<'SQL');
ALTER TABLE users DROP CONSTRAINT users_role_check, ALTER role TYPE text,
  ADD CONSTRAINT users_role_check CHECK (role <> '');
CREATE TABLE scratch (id serial PRIMARY KEY, note text);
CREATE INDEX one ON scratch (note);
CREATE INDEX two ON scratch (length(note));
CREATE VIEW first AS SELECT 1 AS n;
CREATE VIEW second AS SELECT 2 AS n;
CREATE MATERIALIZED VIEW notes AS TABLE scratch;
CREATE UNIQUE INDEX ON notes (id);
CREATE EXTENSION tcn;
SQL
$host->query(<<'SQL');
SELECT tandem.create_stream('s', source => 'source', full_identity => true, keep_dropped => '0',
                            trust_owners => true);
SELECT tandem.add_destination('s', 'target');
SQL
catch_up($host);

# Makes a change on the source, and returns whether the stream has compared definitions for it.
sub causes_pass
{
	my ($sql) = @_;
	my $offset = -s $cluster->logfile;

	$source->query($sql);
	catch_up($host);
	return slurp_file($cluster->logfile, $offset) =~ /pg_tandem compares \w+ relations/ ? 1 : 0;
}

my $MAINTENANCE = <<'SQL';
TRUNCATE scratch RESTART IDENTITY; VACUUM FULL; ANALYZE; VACUUM FREEZE; REINDEX TABLE scratch;
REFRESH MATERIALIZED VIEW notes; REFRESH MATERIALIZED VIEW CONCURRENTLY notes;
SQL
my $NOT_CARRIED = <<'SQL';
CREATE PUBLICATION other FOR TABLE scratch; COMMENT ON PUBLICATION other IS 'Not ours';
SELECT lo_create(100000); COMMENT ON LARGE OBJECT 100000 IS 'A picture';
CREATE ROLE visitor;
SQL
my $session = $source->session;

$session->query(<<'SQL');
CREATE TEMPORARY TABLE work (id serial PRIMARY KEY, note text CHECK (note <> ''))
  WITH (toast.autovacuum_enabled = off);
CREATE TEMPORARY VIEW seen AS TABLE scratch;
COMMENT ON TABLE work IS 'Temporary';
SQL
is(causes_pass('SELECT'), 0, 'temporary tables cause no pass');
is(causes_pass($MAINTENANCE), 0, '... nor does maintenance');
is(causes_pass($NOT_CARRIED), 0, '... nor do publications, large objects and new roles');
$session->query('DISCARD TEMP');
$source->query('DROP PUBLICATION other; SELECT lo_unlink(100000)');

# A position is no definition, and an invalid index is not dumped.  What is dropped goes last.
my @changes = grep { !/setval|UPDATE pg_index/ }
  map { (split /\t/)[0] } split /\n/, slurp_file('t/schema/data/app_drift.tsv');

@changes = ((grep { !/^DROP/ } @changes), grep { /^DROP/ } @changes);
push @changes, split /\n/, <<'SQL';
ALTER TABLE scratch SET (toast.autovacuum_enabled = off)
ALTER INDEX two ALTER 1 SET STATISTICS 50
ALTER INDEX one RENAME TO x; ALTER INDEX two RENAME TO one; ALTER INDEX x RENAME TO two
ALTER VIEW first RENAME TO x; ALTER VIEW second RENAME TO first; ALTER VIEW x RENAME TO second
ALTER SEQUENCE scratch_id_seq OWNED BY NONE
GRANT SELECT (note) ON scratch TO app_reader
COMMENT ON CONSTRAINT scratch_pkey ON scratch IS 'The key'
COMMENT ON SCHEMA public IS 'Ours'
ALTER INDEX one DEPENDS ON EXTENSION tcn
REVOKE USAGE ON TYPE postal_address FROM PUBLIC
CREATE ACCESS METHOD heap2 TYPE TABLE HANDLER heap_tableam_handler
CREATE TEXT SEARCH TEMPLATE plain (LEXIZE = dsimple_lexize)
SQL

my $known = '';

for my $sql (@changes)
{
	$source->query("BEGIN; $sql; COMMIT");
	catch_up($host);

	# Report a difference only for the change that has caused it.
	my $differences = dump_differences($source, $target);

	is($differences eq $known ? '' : $differences, '', $sql);
	$known = $differences;
}
is(causes_pass('ALTER ROLE app_owner RENAME TO steward'), 1, 'a renamed owner causes a pass');

done_testing();
