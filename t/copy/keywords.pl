# Test that names keep their meaning when they are keywords only in the target's major version.
# It needs PEER_CONFIG.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs qw(copy_to);
use TandemTest::Peer qw(peer_is_old);

plan skip_all => 'PEER_CONFIG names no other version' if !$ENV{TANDEM_PEER};
plan skip_all => 'the peer is too old for the extension' if peer_is_old();

my ($old, $new) =
  sort { $a->pg_version->major <=> $b->pg_version->major } new_cluster('own'),
  new_cluster('peer', initdb => [], install_path => $ENV{TANDEM_PEER});

plan skip_all => 'the versions do not differ on SYSTEM_USER'
  if $old->pg_version >= 16 || $new->pg_version < 16;

my $source = new_database($old, 'source');
my $control = new_database($new, 'control');

$_->query('CREATE EXTENSION pg_tandem; CREATE ROLE "system_user"') for $source, $control;

# The table is large enough to have its key built and its foreign key validated in steps of their
# own.
$source->query(<<'SQL');
CREATE SCHEMA system_user AUTHORIZATION system_user;
CREATE TABLE system_user.account (system_user int PRIMARY KEY CHECK (system_user > 0),
  id serial, note text,
  boss int CONSTRAINT system_user REFERENCES system_user.account);
ALTER TABLE system_user.account OWNER TO system_user, ALTER note SET (n_distinct = 5);
INSERT INTO system_user.account (system_user, note) SELECT n, repeat('x', 900)
  FROM generate_series(1, 10000) n;
CREATE MATERIALIZED VIEW system_user.json_table AS SELECT max(system_user) FROM system_user.account;
CREATE FUNCTION json_value(json) RETURNS int RETURN 1;
SELECT lo_create(5000);
GRANT SELECT ON LARGE OBJECT 5000 TO system_user;
SQL
$control->add_node(old => $source);

for my $host ($source, $control)
{
	my $name = 'by_' . $host->name;
	my $target = new_database($new, $name);
	my $from = $host == $source ? q{source => 'local'} : q{source => 'old'};

	$host->add_node($name => $target);
	copy_to($host, $target, $from);
	my $found = $target->query(<<'SQL');
SELECT max, nextval('"system_user".account_id_seq'),
  array(SELECT o FROM unnest(attoptions) o WHERE o !~ '^pg_')
  FROM "system_user"."json_table", pg_attribute
    WHERE attrelid = '"system_user".account'::regclass AND attname = 'note'
SQL
	is($found, '10000|10001|{n_distinct=5}',
		"a copy $name has the view, the sequence and the column's own options");
	$target->fails(
		'INSERT INTO "system_user".account VALUES (0)',
		'23514',
		qr/check constraint/,
		'... and a check on the column');
	unlike(
		copy_to($host, $target, $from, q{if_exists => 'truncate'}),
		qr/left out: (?!extension)|keeps its definition|keeps its priv/,
		'... and a second one knows every object again');
}

done_testing();
