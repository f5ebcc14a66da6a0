# Test that the schema can be dumped through PgBouncer in session mode, which accepts no startup
# options.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs      qw(new_target copy_to);
use TandemTest::PgBouncer qw(skip_without_pgbouncer);
use TandemTest::Streams   qw(new_host);

skip_without_pgbouncer();

my $cluster = new_cluster('main');
my $host = new_host($cluster, 'host');
my $source = new_database($cluster, 'source');

$source->query(<<'SQL');
CREATE TABLE paths (id serial PRIMARY KEY, path text DEFAULT 'C:\new''s\' CHECK (path <> 'a\b'),
  raw bytea DEFAULT '\x005c',
  since timestamptz DEFAULT '2024-01-01 00:00+00');
COMMENT ON TABLE paths IS 'ends in \';
CREATE FUNCTION slash() RETURNS text LANGUAGE sql AS $$SELECT E'\\'$$;
INSERT INTO paths DEFAULT VALUES;
CREATE ROLE awkward SUPERUSER LOGIN;
ALTER ROLE awkward SET standard_conforming_strings = off;
ALTER ROLE awkward SET bytea_output = escape;
ALTER ROLE awkward SET TimeZone = 'Asia/Kolkata';
SQL

my $pooler = TandemTest::PgBouncer->new(
	databases => { source => [$source] },
	users => ['awkward'],
	pool_mode => 'session');
my $pooled = $pooler->pool('source')->with(user => 'awkward');
my $target = new_target($host, $cluster, 'target');

$host->add_node(pooled => $pooled);
copy_to($host, $target, q{source => 'pooled'});
same_data(
	$source, $target,
	definitions => 1,
	name => 'the definitions arrive, whatever the settings of the pooled sessions');

done_testing();
