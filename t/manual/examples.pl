# Test that every SQL example of the manual runs, and that the recipes do what they say.  A page
# needs an entry in %PAGES only if its examples assume some setup, or to check their outcome.
# The pages that use PgBouncer are left to switchover.pl.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(tables_of block_inserts wait_until_blocked unblock);
use TandemTest::Streams qw(leftovers);
use TandemTest::Manual  qw(manual_pages code_blocks statements);
use TandemTest::Manual::Reader;
use TandemTest::Routes qw(has_rows);

# Returns the database of a host, after creating the source's roles there.
sub with_roles
{
	my ($reader, $host) = @_;
	my $database = $reader->host($host);

	$database->query('CREATE ROLE app LOGIN');
	return $database;
}

# Does the same, and registers the database as a node.
sub node
{
	my ($reader, $name, $host) = @_;
	my $database = with_roles($reader, $host);

	$reader->host('db1')->add_node($name => $database);
	return $database;
}

sub empty
{
	my ($database) = @_;

	return $database->query('DROP OWNED BY app');
}

sub drift
{
	my ($database) = @_;

	return $database->query(
		'UPDATE price SET amount = 0 WHERE price_id = 1; DELETE FROM orders WHERE order_id = 5');
}

# Returns the rows of the first result that a page shows, as psql -At prints them.
sub shown_rows
{
	my ($page) = @_;
	my ($block) = grep { $_->[0] eq 'text' } code_blocks($page);
	my (undef, undef, @rows) = split /\n/, $block->[1];

	return join "\n", map { s/^ +| +$//gr =~ s/ *[|] */|/gr } @rows;
}

sub migration
{
	my ($reader, $source) = @_;
	my $target = with_roles($reader, 'db2');
	my $writer = $source->with(user => 'app')->background(<<'SQL');
DO $$BEGIN
    LOOP
        INSERT INTO orders (total) VALUES (1);
        UPDATE audit_log SET entry = currval('orders_order_id_seq');
        COMMIT;
        PERFORM pg_sleep(0.05);
    END LOOP;
END$$
SQL

	$source->wait_for('SELECT count(*) > 100 FROM orders');
	like(
		$reader->run_through(qr/preflight/),
		qr/\Aerror\|public.audit_log\|[^\n]*no usable replica identity[^\n]*\z/,
		'preflight finds what the page expects');
	$reader->run_through(qr/add_destination/);
	$target->wait_for(
		'SELECT count(*) > ' . $source->query('SELECT count(*) FROM orders') . ' FROM orders');
	$source->with(user => 'app')
	  ->query(
		q{ALTER TABLE orders ADD status text DEFAULT 'open'; CREATE INDEX ON orders (status)});
	like($reader->run_through(qr/compare/),
		qr/^t\|/, 'the target follows a migration, and is equal while the application writes');

	$reader->run_through(qr/drop_stream/);
	is($writer->finish->{sqlstate}, '57P01', 'the application wrote until it was ended');
	like(
		$source->with(user => 'app')->attempt('SELECT')->{err},
		qr/too many connections/,
		'... and cannot come back');
	$source->fails('DELETE FROM audit_log', '25006', qr/"new"/, 'a straggler is fenced out');
	$source->query(q{SELECT tandem.unfence('local')});
	same_data($source, $target, definitions => 1, name => 'the target has all that it wrote');
	is(leftovers($source) . leftovers($target), '', 'the stream leaves nothing');
	return;
}

sub stores
{
	my ($reader, $office) = @_;
	my %ids = (north => 1, south => 2);

	$reader->run_up_to(qr/UPDATE customer/);
	is( $reader->host('north')->query(
			'SELECT count(*) FROM payment JOIN rental USING (rental_id) WHERE customer_id = 3'),
		3,
		'the customer begins in the north');
	is($reader->run_through(qr/compare/), 't', 'the compare knows the routes');
	for my $name (sort keys %ids)
	{
		my $store = $reader->host($name);
		my $here = "store_id = $ids{$name}";

		is( join(' ', tables_of($store) =~ /(?:public|sales)\.(\w+)/g),
			'customer film inventory payment rental',
			"$name has the listed tables");
		has_rows(
			$office, $store,
			{
				film => 'TABLE film',
				customer => "SELECT * FROM customer WHERE $here",
				inventory => "SELECT * FROM inventory WHERE $here",
				rental =>
				  "SELECT rental.* FROM rental JOIN customer USING (customer_id) WHERE $here",
				payment => "SELECT payment_id, rental_id, amount, NULL FROM payment
				     JOIN rental USING (rental_id) JOIN customer USING (customer_id) WHERE $here"
			},
			'... with its own rows, and no card numbers');
	}
	return;
}

sub nightly_check
{
	my ($reader, $source) = @_;
	my $replica = with_roles($reader, 'db2')->run_files('t/lib/TandemTest/Manual/shop.sql');

	like($reader->run_through(qr/compare/), qr/^1\|done\|t\|/, 'the check passes by hand');

	my ($command) = $reader->run_up_to(qr/schedule\('check'/) =~ /\$\$(.*)\$\$/;
	my $alert = $reader->run_up_to(qr/healthy/);

	is($source->query($alert), 't', 'the alert is quiet');
	drift($replica);
  SKIP:
	{
		if (!has_extension('pg_cron'))
		{
			$source->attempt($command);
			skip('pg_cron is not installed', 2);
		}
		like($reader->run_cron_job('purge'), qr/^succeeded/, 'pg_cron runs the purge');
		like($reader->run_cron_job('check'),
			qr/^failed.*differ/s, 'drift fails its run of the check');
	}
	is($reader->run_through(qr/healthy/), 'f', 'drift raises the alert');
	is( join("\n", sort split /\n/, $reader->run_through(qr/tandem.differences/)),
		qq{public.orders|missing|{"order_id": 5}|\npublic.price|changed|{"price_id": 1}|{amount}},
		'... and is shown');
	$reader->run_through(qr/repair/);
	same_data($source, $replica, schema => 'public', name => 'the repair removes it');
  SKIP:
	{
		skip('pg_cron is not installed', 1) if !has_extension('pg_cron');
		like($reader->run_cron_job('check'), qr/^succeeded/, '... and the next run passes');
	}
	return;
}

sub staging
{
	my ($reader, $production) = @_;
	my $staging = $reader->host('staging');
	my %masked = (
		customer => q{SELECT customer_id, store_id, 'Customer ' || customer_id,
		      customer_id || '@example.invalid', NULL, address_id FROM customer},
		address => q{SELECT address_id, 'Street ' || address_id FROM address},
		payment => 'SELECT payment_id, rental_id, amount, NULL FROM payment',
		map { $_ => "TABLE $_" } qw(film inventory rental price notice ticket orders sales.target));

	$reader->run_through(qr/tandem.copy/);
	has_rows($production, $staging, \%masked, 'staging has the masked rows');
	unlike(tables_of($staging), qr/audit/, '... and no audit log');

	drift($staging);
	$production->query(
		q{INSERT INTO customer (store_id, name, email, phone)
		    VALUES (1, 'New', 'new@private.example', '555')}
	);
	$reader->run_through(qr/tandem.copy/);
	has_rows($production, $staging, \%masked, 'a refresh brings it up to date');
	return;
}

sub schema_changes
{
	my ($reader, $source) = @_;
	my $target = node($reader, new => 'db2');

	$source->query(
		q{SELECT tandem.create_stream('move', full_identity => true);
		  SELECT tandem.add_destination('move', 'new')}
	);
	is( $reader->run_through(qr/schema_changes/),
		shown_rows('docs/schema-changes.md'),
		'the view has the rows that the page shows');
	same_data($source, $target, rows_only => 1, definitions => 1, name => 'the target follows');
	is($reader->run_through(qr/status <> 'done'/), '', 'no change is left');

	my $notices = $source->query('TABLE notice ORDER BY 1');

	$reader->run_through(qr/CREATE TABLE notice/);
	like($reader->run_shell(qr/tandem_dropped/), qr/Was public.notice/,
		'a dropped table is listed');
	is($source->query('TABLE notice ORDER BY 1'), $notices, '... and its rows can be had back');
	$source->query(q{SELECT tandem.catch_up('move')});
	is($target->query('TABLE notice ORDER BY 1'), $notices, '... also on the target');
	return;
}

my %PAGES = (
	'docs/schema-changes.md' => \&schema_changes,
	'docs/migration.md' => \&migration,
	'docs/stores.md' => \&stores,
	'docs/nightly-check.md' => \&nightly_check,
	'docs/staging.md' => \&staging,

	'README.md' => sub {
		my ($reader, $source) = @_;
		my $target = with_roles($reader, 'db2');

		$reader->run_through(qr/repair/);
		same_data($source, $target, definitions => 1, name => 'the first example copies');
	},
	'docs/compare.md' => sub {
		my ($reader, $source) = @_;
		my $replica = node($reader, replica => 'db2');

		$source->query(q{SELECT tandem.copy('replica')});
		drift($replica);
	},
	'docs/definitions.md' => sub {
		my ($reader, $source) = @_;
		my $replica = node($reader, replica => 'db2');

		$source->query(q{SELECT tandem.copy('replica'); CREATE INDEX ON orders (total)});
		$replica->query(
			'ALTER TABLE price ALTER amount TYPE numeric(8,2);
			 CREATE TABLE price_backup (amount numeric)');
		is( $reader->run_through(qr/compare_schema/),
			"missing|index|public.orders_total_idx|USING btree (total)|\n"
			  . "changed|column|public.price.amount|numeric|numeric(8,2)\n"
			  . 'extra|table|public.price_backup||(amount numeric)',
			'the differences are those that the page shows');
		$reader->run_through(qr/drop_extra/);
		is($source->query(q{SELECT count(*) FROM tandem.compare_schema('replica')}),
			0, '... and are repaired');
	},
	'docs/copy.md' => sub {
		my ($reader, $source) = @_;
		my $target = node($reader, new => 'db2');

		# The first examples are alternatives, and each wants an empty target.
		for (1 .. 3)
		{
			empty($target);
			$reader->run_through(qr/copy\('new'/);
		}
		$source->add_node(old => $target);
		empty($source);
	},
	'docs/jobs.md' => sub {
		my ($reader, $source) = @_;
		my $target = node($reader, new => 'db2');

		is($reader->run_through(qr/tandem.wait/), 'done', 'job 1 ends');

		my $blocker = block_inserts($target, 'orders', 'true');
		$source->query(
			q{SELECT tandem.copy('new', '{orders}', if_exists => 'truncate', wait => false)});
		wait_until_blocked($target);
		is($reader->run_through(qr/cancel/), 'cancelled', 'job 2 is cancelled');
		unblock($blocker);
		is($reader->run_through(qr/resume/), 'done', '... and resumed');
	},
	'docs/nodes.md' => sub {
		my ($reader, $source) = @_;

		$source->query('CREATE ROLE mover LOGIN');
	},
	'docs/routers.md' => sub {
		my ($reader) = @_;

		with_roles($reader, 'north');
	},
	'docs/rules.md' => sub {
		my ($reader, $source) = @_;

		node($reader, new => 'db2');
		$source->query(
			q{SELECT tandem.create_stream('shop', '{audit_log}', full_identity => true);
			  SELECT tandem.add_destination('shop', 'new')}
		);
	},
	'docs/split.md' => sub {
		my ($reader, $source) = @_;

		$source->query(q{SELECT tandem.create_stream('stores', '{film}', split_after => '0')});
		for my $store (qw(north south))
		{
			node($reader, $store => $store);
			$source->query("SELECT tandem.add_destination('stores', '$store')");
		}
	},
	'docs/upgrading.md' => sub {
		my ($reader, $source) = @_;

		$source->query(q{SELECT tandem.create_stream('old', '{film}', ddl => 'stop')});
		$reader->run_through(qr/alter_stream/);
		is($source->query('SELECT ddl FROM tandem.streams'), 'follow', 'the stream is switched');
		$source->query(q{SELECT tandem.drop_stream('old')});
	},
	'docs/streams.md' => sub {
		my ($reader) = @_;

		node($reader, new => 'db2');
	});

for my $page (grep { statements($_) && !m{/(?:switchover|major-upgrade)\.md\z} } manual_pages())
{
	my $reader = TandemTest::Manual::Reader->new($page);

	(delete $PAGES{$page})->($reader, $reader->host('db1')) if $PAGES{$page};
	$reader->finish;
}
is_deeply([ keys %PAGES ], [], 'each page that this test knows has examples');

done_testing();
