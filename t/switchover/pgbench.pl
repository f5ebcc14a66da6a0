# Test a switchover there and back while pgbench runs through PgBouncer, with migrations between the
# two.  If PEER_CONFIG names an older version, the old side has that version.

use strict;
use warnings;

use IPC::Run;
use PostgreSQL::Test::Utils qw(append_to_file slurp_file);
use Test::More;

use TandemTest;
use TandemTest::Migrations qw(older_peer);
use TandemTest::PgBouncer  qw(skip_without_pgbouncer);
use TandemTest::Switchover qw(new_server);

skip_without_pgbouncer();

my $new_cluster = new_server('new');
my $old_cluster = new_server('old', older_peer($new_cluster));
my $move = TandemTest::Switchover->new(
	'bank', $old_cluster, $new_cluster,
	host => $new_cluster,
	pooler => {},
	stream => 'full_identity => true',
	sql => <<'SQL');
CREATE TABLE account (id int PRIMARY KEY, balance int NOT NULL DEFAULT 0);
CREATE TABLE transfer (id serial PRIMARY KEY, client int, n int, account int REFERENCES account,
  amount int, port text DEFAULT current_setting('port'));
CREATE TABLE history (id int GENERATED ALWAYS AS IDENTITY, client int, n int);
INSERT INTO account SELECT generate_series(1, 200);
SQL
my ($old, $new) = ($move->source, $move->target);
my $folder = PostgreSQL::Test::Utils::tempdir();

note('from ' . $old_cluster->pg_version . ' to ' . $new_cluster->pg_version);

# Each client numbers its transactions.  pgbench logs one only when its commit is acknowledged.
append_to_file("$folder/transfer.sql", <<'SQL');
\set n :n + 1
\set account random(1, 200)
\set amount random(1, 5000)
BEGIN;
UPDATE account SET balance = balance + :amount WHERE id = :account;
INSERT INTO transfer (client, n, account, amount) VALUES (:client_id, :n, :account, :amount);
INSERT INTO history (client, n) VALUES (:client_id, :n);
END;
SQL

my $said = '';
my $pgbench = IPC::Run::start(
	[
		qw(pgbench -n -c 4 -R 150 -T 3600 -D n=0 -l), "--log-prefix=$folder/log",
		'-f', "$folder/transfer.sql",
		$move->pool->conninfo
	],
	'>&',
	\$said);

END
{
	local $? = 0;
	$pgbench->kill_kill if $pgbench;
}

sub wait_for_load
{
	my $count = 'SELECT count(*) FROM transfer';
	my $goal = $move->source->query($count) + 100;

	return wait_until(
		'the load to go on',
		sub {
			$pgbench->pump_nb;
			die "pgbench says: $said" if $said =~ /error|abort/;
			return $move->source->query($count) >= $goal;
		});
}

wait_for_load();

my $result = $move->switch_over;

note("the pause was $result->{pause}");
is($result->{reverse_stream}, 's_reverse', 'the call names the way back');
is($move->host->query("SELECT interval '$result->{pause}' > '0'"), 't', '... and its pause');
unlike($result->{err}, qr/WARNING/, '... and warns of nothing');
wait_for_load();
is_deeply($move->observe, $move->at_rest, 'only the new side takes writes');
$old->fails(
	'UPDATE account SET balance = 0', '25006',
	qr/"new"/, '... and a straggler is told where to go');

$move->pool->query(<<'SQL');
ALTER TABLE account ADD status text NOT NULL DEFAULT 'open';
CREATE INDEX transfer_client ON transfer (client);
CREATE TABLE branch (id serial PRIMARY KEY, name text);
INSERT INTO branch (name) VALUES ('north');
UPDATE account SET status = 'closed' WHERE id = 7;
SQL
$move->catch_up;
is( $old->query(
		q{SELECT status, name, to_regclass('transfer_client') FROM account a, branch WHERE a.id = 7}
	),
	'closed|north|transfer_client',
	'a migration reaches the old side');
$old->fails('DELETE FROM branch', '25006', qr/"new"/, '... where its new table is fenced too');

SKIP:
{
	skip('this needs an old side before 15, and a new one from 15', 4)
	  if $old_cluster->pg_version->major >= 15 || $new_cluster->pg_version->major < 15;

	$move->pool->query('CREATE UNIQUE INDEX modern ON branch (name) NULLS NOT DISTINCT');
	like(
		$move->host->attempt(q{SELECT tandem.catch_up('s_reverse')})->{err},
		qr/ERROR: .*modern/s,
		'DDL that the old side cannot parse fails there');

	# A later version retries the change, and lets the rows go on.
	my $stops = $old_cluster->pg_version->major < 14;

	$move->host->wait_for('SELECT state FROM tandem.destinations', 'stopped') if $stops;
	like(
		$move->host->query(
			q{SELECT object, error FROM tandem.schema_changes WHERE status = 'failed'}),
		qr/modern\|.*syntax error/,
		'... which a view shows');
	like(
		$move->host->attempt($move->call)->{err},
		qr/ERROR: .*modern/s,
		'... and which stops the way back');
	wait_for_load();
	is($move->probe($old), '25006', '... while the application stays where it is');
	$move->pool->query('DROP INDEX modern');
	$move->host->query(q{SELECT tandem.resume_stream('s_reverse')}) if $stops;
}

$result = $move->switch_over;
note("the pause was $result->{pause}");
is($result->{reverse_stream}, 's', 'the way back leaves a stream with the first name');
unlike($result->{err}, qr/WARNING/, '... and warns of nothing');
wait_for_load();
is($move->pool->query(q{INSERT INTO branch (name) VALUES ('south') RETURNING id > 1}),
	't', 'the sequence of the new table has come along');

# To pgbench, this signal says that its time is up.
$pgbench->signal('ALRM');
ok($pgbench->finish && $said !~ /error|abort|failed transactions: [1-9]/, 'no client saw an error')
  or diag($said);
undef $pgbench;

my %count;
my @acknowledged =
  sort map { "$_|" . ++$count{$_} } map { slurp_file($_) =~ /^(\d+) /mg } glob "$folder/log.*";

is_deeply([ sort split /\n/, $old->query("SELECT client, n FROM $_") ],
	\@acknowledged, "every acknowledged write is in $_, once")
  for qw(transfer history);
is($old->query('SELECT count(*) - count(DISTINCT id) FROM history'), 0, 'no number was used twice');
is($old->query('SELECT sum(balance) - (SELECT sum(amount) FROM transfer) FROM account'),
	0, 'the balances add up');
is( $old->query(<<'SQL'), join(' ', map { $_->cluster->port } $old, $new, $old),
SELECT string_agg(port, ' ' ORDER BY id)
  FROM (SELECT id, port, lag(port) OVER (ORDER BY id) AS before FROM transfer) t
 WHERE port IS DISTINCT FROM before
SQL
	'the writes were made on the old side, then on the new, then on the old');
$move->is_at_rest('the new side is fenced, and follows the old');

done_testing();
