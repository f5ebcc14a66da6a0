# Test that the streams, unfinished jobs and grants that version 0.1 has made keep working after
# an update.  Version 0.1 is built from the history in git.

use strict;
use warnings;

use File::Copy              qw(copy);
use PostgreSQL::Test::Utils qw(run_command slurp_file);
use Test::More;

use TandemTest;
use TandemTest::Jobs qw(new_target start_copy job_state block_inserts wait_until_blocked unblock);
use TandemTest::Streams qw(new_host catch_up wait_for_state);
use TandemTest::Release qw(same_catalog);
use TandemTest::Roles   qw(create_roles admit);
use TandemTest::Split   qw(wait_for_split wait_for_one_slot take_down bring_up);

my $RELEASE = $ENV{TANDEM_RELEASE}
  or plan skip_all => 'version 0.1 cannot be built without the history in git';

sub directory
{
	my ($pg_config, $option) = @_;

	return (run_command([ $pg_config, $option ]))[0];
}

# As "make install" does, this replaces files and leaves running processes their old ones.
sub install_this_version
{
	for my $place ([ '--pkglibdir', '' ], [ '--sharedir', '/extension' ])
	{
		my ($from, $to) = map { directory($_, $place->[0]) . $place->[1] } 'pg_config',
		  "$RELEASE/bin/pg_config";

		for my $name (map { s{.*/}{}r } glob "$from/pg_tandem*")
		{
			unlink "$to/$name";
			copy("$from/$name", "$to/$name") or BAIL_OUT("could not install $name: $!");
		}
	}
	return;
}

my ($frozen, $built) =
  map { slurp_file(directory($_, '--sharedir') . '/extension/pg_tandem--0.1.sql') } 'pg_config',
  "$RELEASE/bin/pg_config";

ok($frozen eq $built, 'the script of 0.1 is as its commit builds it');

my %SETTINGS = (
	install_path => $RELEASE,
	wal_level => 'logical',
	max_worker_processes => 24,
	max_replication_slots => 16,
	max_wal_senders => 16);
my $preloaded = new_cluster('preloaded', %SETTINGS, shared_preload_libraries => 'pg_tandem');
my $plain = new_cluster('plain', %SETTINGS);
my $targets = new_cluster('targets');
my $UPDATE = 'ALTER EXTENSION pg_tandem UPDATE';

# "visit" has no key, so nothing but its rows would show a change that is applied twice.
my $TABLES = <<'SQL';
CREATE TABLE client (id int PRIMARY KEY, store int NOT NULL, card text);
CREATE TABLE sale (id int PRIMARY KEY, client int NOT NULL REFERENCES client);
CREATE TABLE visit (n int);
SQL

sub write_rows
{
	my ($source, $first, $count) = @_;
	my $last_id = $first + $count - 1;

	return $source->query(<<"SQL");
INSERT INTO client SELECT id, 1 + id % 2, 'secret ' || id FROM generate_series($first, $last_id) id;
INSERT INTO sale SELECT id, id FROM generate_series($first, $last_id) id;
INSERT INTO visit SELECT generate_series($first, $last_id);
UPDATE client SET store = 3 - store WHERE id = $first
SQL
}

sub has_its_rows
{
	my ($source, $target, $store, $name) = @_;
	my $rows = sub {
		my ($card, $which) = @_;

		return
			"SELECT id, store, $card FROM client WHERE $which ORDER BY 1; TABLE visit ORDER BY 1;"
		  . "SELECT * FROM sale WHERE client IN (SELECT id FROM client WHERE $which) ORDER BY 1;
		     SELECT count(*) FROM sale"
		  . ($which eq 'true' ? '' : " WHERE client IN (SELECT id FROM client WHERE $which)");
	};

	local $Test::Builder::Level = $Test::Builder::Level + 1;
	return is($target->query($rows->('card', 'true')),
		$source->query($rows->('left(card, 1)', "store = $store")), $name);
}

# Under 0.1, preloaded: a routed and masked stream with a backlog, a destination that is split off,
# an interrupted copy, and a compare that has found differences.
my $shop = new_host($preloaded, 'shop', $TABLES);
my ($north, $south) = map { new_target($shop, $targets, $_) } qw(north south);
my ($spare, $drifted) =
  map { new_target($shop, $targets, $_, $TABLES =~ s/ REFERENCES client//r) } qw(spare drifted);

create_roles($shop, 'mover');
admit($shop, 'mover');
write_rows($shop, 1, 100);
$shop->query(<<'SQL');
SELECT tandem.alter_node('north', external_id => '1', node_group => 'stores'),
  tandem.alter_node('south', external_id => '2', node_group => 'stores'),
       tandem.alter_node('spare', node_group => 'everything'),
         tandem.alter_node('drifted', node_group => 'everything');
SELECT tandem.route_by_column('stores', '{client}', 'store');
SELECT tandem.route_by_parent('stores', '{sale}', 'client');
SELECT tandem.map_table('stores', 'client', expressions => '{"card": "left(card, 1)"}');
SELECT tandem.create_stream('s', full_identity => true, split_after => '0');
SELECT tandem.add_destination('s', 'north');
SELECT tandem.add_destination('s', 'south');
SELECT tandem.split('s', 'south', merge_within => '0')
SQL
write_rows($shop, 101, 50);
$shop->query(q{SELECT tandem.catch_up('s')});
take_down($north, $south);
write_rows($shop, 151, 50);

my $compare = $shop->query(q{SELECT job_id FROM tandem.compare('drifted', rechecks => 0)});
my $blocker = block_inserts($spare, 'visit', 'NEW.n = 150');
my $copy = start_copy($shop, $spare);

wait_until_blocked($spare);
$shop->wait_for(
	"SELECT count(*) FROM tandem.job_tables WHERE job_id = $copy AND rows = 200 AND state = 'done'",
	2);

# Under 0.1, not preloaded: streams into tables that have others' rows.
my $ACCOUNT = 'CREATE TABLE account (id int PRIMARY KEY, tenant int NOT NULL);';
my $OTHERS = 'INSERT INTO account VALUES (101, 9), (102, 9)';
my $tenants = new_host($plain, 'tenants', "$ACCOUNT INSERT INTO account VALUES (1, 1), (2, 1)");
my %target = (
	(   map { $_ => new_target($tenants, $targets, $_, "$ACCOUNT $OTHERS") }
		  qw(purged appended attached)),
	own => new_target($tenants, $targets, 'own', $ACCOUNT));

$target{attached}->query('INSERT INTO account VALUES (1, 1), (2, 1)');
$tenants->query(<<'SQL');
SELECT tandem.alter_node(name, node_group => 'everything')
  FROM unnest('{purged, appended, own}'::text[]) name;
SELECT tandem.alter_node('attached', external_id => '1', node_group => 'moved');
SELECT tandem.route_by_column('moved', '{account}', 'tenant');
SELECT tandem.create_stream('s', full_identity => true);
SELECT tandem.add_destination('s', 'purged', if_exists => 'append');
SELECT tandem.add_destination('s', 'own');
SELECT tandem.purge('0');
SELECT tandem.add_destination('s', 'appended', if_exists => 'append');
SELECT tandem.add_destination('s', 'attached', copy => false)
SQL

my $cards = new_host($plain, 'cards',
	'CREATE TABLE card (id int PRIMARY KEY, number text) PARTITION BY RANGE (id)');
my $masked = new_target($cards, $targets, 'masked');

$cards->query(<<'SQL');
SELECT tandem.alter_node('masked', node_group => 'tests'),
  tandem.map_table('tests', 'card', expressions => '{"number": "left(number, 1)"}');
CREATE TABLE old_card PARTITION OF card DEFAULT;
INSERT INTO card VALUES (1, 'secret')
SQL

# Under 0.1: a plain stream whose target has missed some DDL, and has an index of its own.
my $blog = new_host($plain, 'blog', <<'SQL');
CREATE TABLE post (id int PRIMARY KEY, title text);
CREATE TABLE label (id int PRIMARY KEY);
INSERT INTO post VALUES (1, 'first');
INSERT INTO label VALUES (1)
SQL
my $reader = new_target($blog, $targets, 'reader');

$blog->query(<<'SQL');
SELECT tandem.create_stream('s');
SELECT tandem.add_destination('s', 'reader');
CREATE INDEX missed ON post (title);
ALTER INDEX label_pkey RENAME TO tag_pkey;
ALTER TABLE label RENAME TO tag;
INSERT INTO tag VALUES (2);
SELECT tandem.catch_up('s');
SELECT tandem.pause_stream('s')
SQL
$reader->query('CREATE INDEX own ON post (id, title)');

my $busy = new_target($tenants, $targets, 'busy', $ACCOUNT);
my $busy_blocker = block_inserts($busy, 'account', 'true');

$tenants->query(q{SELECT tandem.alter_node('busy', node_group => 'everything')});

my $busy_copy = start_copy($tenants, $busy);

wait_until_blocked($busy);

install_this_version();

$shop->fails(
	$UPDATE, '55000',
	qr/restart the server first/,
	'the update is refused while the old library is preloaded');
$preloaded->restart;

# The restarted server has inherited the input of the blockers' psql, which would never see its end.
unblock($blocker->submit('\q'));
bring_up($north, $south);
$shop->wait_for(q{SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'pg_tandem capture'},
	1);
wait_until('the worker to say why it waits',
	sub { slurp_file($preloaded->logfile) =~ /LOG:  extension pg_tandem is at version 0\.1/ });
$shop->fails(
	q{SELECT tandem.catch_up('s')}, '55000',
	qr/\Q$UPDATE\E/, 'under the new library, a call asks for the update');
$shop->fails(
	'DROP EXTENSION pg_tandem CASCADE',
	'2BP01',
	qr/while it has streams/,
	'... and the slots are still guarded');
write_rows($shop, 201, 50);
is($north->query('SELECT count(*) FROM visit'), 150, '... and the stream waits');

my $UNCHANGED = 'SELECT xmin FROM client WHERE id < 100 ORDER BY id';
my @before = map { $_->query($UNCHANGED) } $north, $south;
my $jobs = $shop->query('SELECT count(*) FROM tandem.job');

$shop->query($UPDATE);
$shop->query(q{SELECT tandem.catch_up('s', timeout => '150 s')});
has_its_rows($shop, $north, 1, 'after the update the backlog arrives, routed and masked');
has_its_rows($shop, $south, 2, '... also where it is split off');
wait_for_split($shop, 'south');
$shop->query(q{SELECT tandem.merge('s', 'south')});
wait_for_one_slot($shop);
write_rows($shop, 251, 50);
$shop->query(q{SELECT tandem.catch_up('s', timeout => '150 s')});
has_its_rows($shop, $south, 2, 'that destination is merged back');
is($shop->query('SELECT count(*) FROM tandem.jobs'), $jobs, 'no job has resynced anything');
is_deeply([ map { $_->query($UNCHANGED) } $north, $south ],
	\@before, '... and no earlier row was written again');
is( $north->query(
		q{SELECT format('TABLE %s', oid::regclass) FROM pg_class
		    WHERE relname ~ '^stream_.*_format$' \gexec}
	),
	2,
	"the target's records have the new format");

is($shop->query('SELECT ddl FROM tandem.streams'), 'stop', "the stream has ddl => 'stop'");
is( $north->query(
		q{SELECT format('SELECT count(*) FROM %s WHERE applied <> 0 AND source_oid <> 0',
		      oid::regclass)
		    FROM pg_class WHERE relname ~ '^stream_.*_shapes$' \gexec}
	),
	3,
	'the target has a record of the shape of each table');

is(job_state($shop, $copy), 'interrupted', 'the copy was interrupted');
is($shop->query("SELECT state FROM tandem.resume($copy)"), 'done', '... and is resumed');
same_data($shop, $spare, rows_only => 1, name => '... with each row once');
is($shop->query("SELECT inserted FROM tandem.repair($compare)"),
	600, "the compare's differences are repaired");

$tenants->fails(
	$UPDATE, '55006',
	qr/while job $busy_copy is running/,
	'the update is refused while a job of the old library runs');
unblock($busy_blocker->submit('\q'));
$tenants->wait_for("SELECT state FROM tandem.jobs WHERE job_id = $busy_copy", 'done');

my $worker = $tenants->query('SELECT pid FROM tandem.streams');

$tenants->query(
	q{CREATE ROLE operator;
	  GRANT EXECUTE ON FUNCTION tandem.compare TO operator;
	  GRANT EXECUTE ON FUNCTION tandem.cutover TO operator WITH GRANT OPTION}
);
$tenants->query($UPDATE);
is( $tenants->query(
		q{SELECT proname, is_grantable FROM pg_proc, aclexplode(proacl)
		    WHERE grantee = 'operator'::regrole ORDER BY 1}),
	"compare|f\ncutover|t",
	'functions that gain an argument keep their grants');
$tenants->query(q{INSERT INTO account VALUES (3, 1)});
$tenants->wait_for(q{SELECT pid IS NOT NULL FROM tandem.streams});
$tenants->query(q{SELECT tandem.catch_up('s', timeout => '150 s')});
isnt($tenants->query('SELECT pid FROM tandem.streams'),
	$worker, 'without a restart, the update replaces the worker');
for my $name (qw(purged appended attached))
{
	$tenants->fails(
		"SELECT tandem.resync('s', '$name')",
		'2BP01',
		qr/also holds rows/,
		"the shared table of 0.1's destination \"$name\" is not resynced");
	is($target{$name}->query('SELECT array_agg(id ORDER BY id) FROM account'),
		'{1,2,3,101,102}', '... and keeps all its rows');
}
$target{own}->query($OTHERS);
$tenants->query(q{SELECT tandem.resync('s', 'own')});
same_data(
	$tenants, $target{own},
	rows_only => 1,
	name => 'one that was empty is resynced as before');
$tenants->query('CREATE INDEX by_store ON account ((id + 1))');
$tenants->fails(
	q{SELECT tandem.cutover('s', 'own')},
	'55000',
	qr/by_store is missing/,
	'... and its cutover compares the definitions');

my $INDEXES = q{SELECT string_agg(indexname, ' ' ORDER BY indexname) FROM pg_indexes
  WHERE tablename = 'post'};

$jobs = $blog->query('SELECT count(*) FROM tandem.job');

my $updated_at = literal($blog->query('SELECT now()'));

$blog->query("$UPDATE; INSERT INTO post VALUES (2, 'second'); INSERT INTO tag VALUES (3)");
$blog->wait_for(q{SELECT pid IS NOT NULL FROM tandem.streams});
is( $blog->query(
		"SELECT state, state_since BETWEEN $updated_at AND now() FROM tandem.destinations"),
	'paused|t',
	'a state that began under 0.1 counts from the update');
$blog->query(q{SELECT tandem.resume_stream('s')});
catch_up($blog);
is($reader->query('SELECT count(*) FROM post; SELECT count(*) FROM tag'),
	"2\n3", 'a stream goes on although its target has missed DDL under 0.1');

$blog->query(q{ALTER TABLE post ADD likes int DEFAULT 7; INSERT INTO post VALUES (3, 'third', 1)});
wait_for_state($blog, $reader, 'stopped');
like(
	$blog->query('SELECT error FROM tandem.destinations'),
	qr/column public\.post\.likes\..*ddl => 'follow'/,
	'it stops at a new shape, and says how to follow');
is($reader->query('TABLE post ORDER BY 1'), "1|first\n2|second", '... and alters nothing');

$blog->query(
	q{SELECT tandem.alter_stream('s', ddl => 'follow'); SELECT tandem.resume_stream('s');
	  CREATE INDEX by_likes ON post (likes)}
);
catch_up($blog);
is( $reader->query('TABLE post ORDER BY 1'),
	"1|first|7\n2|second|7\n3|third|1",
	"with ddl => 'follow' it follows that change");
is( $reader->query($INDEXES),
	'by_likes own post_pkey',
	'... and later ones, but leaves what differed under 0.1 as it is');
is($blog->query('SELECT count(*) FROM tandem.jobs'), $jobs, '... with no resync');
$blog->fails(
	q{SELECT tandem.cutover('s', 'reader')},
	'55000',
	qr/public\.missed is missing/,
	'... and a cutover names what is lacking');

$cards->query('ALTER TABLE card DETACH PARTITION old_card');
$cards->query($UPDATE);
$cards->query(q{SELECT tandem.copy('masked')});
is($masked->query('SELECT number FROM old_card'),
	's', 'a partition that is detached before the update keeps its mask');
is($cards->query(q{SELECT count(*) FROM tandem.job_messages WHERE message ~ 'acl'}),
	0, "... and a copy passes over the extension's grants");

my $fresh = new_host($preloaded, 'fresh');

admit($fresh, 'mover');
$shop->query(q{SELECT tandem.drop_stream('s')});
same_catalog($shop, $fresh, 'the catalog and the grants are those of a fresh install');

done_testing();
