# Test tables whose columns or names change while they are streamed, and a destination that
# retries while another goes on.

use strict;
use warnings;

use TandemTest;
use TandemTest::Streams    qw(catch_up);
use TandemTest::BatchModes qw(new_stream on_each each_is write_backlog wait_for_state);
use Test::More;

my ($source, @targets) = new_stream(join '',
	map { "CREATE TABLE $_ (id int PRIMARY KEY, v text);" } qw(items "Other.Items" bulk));

write_backlog(
	$source,
	q{INSERT INTO items VALUES (1, 'a');
	  ALTER TABLE items ADD extra int; INSERT INTO items VALUES (2, 'b', 2)}
);
catch_up($source);
each_is(\@targets, 'TABLE items ORDER BY 1', "1|a|\n2|b|2", 'an added column arrives in order');

on_each(\@targets, 'ALTER TABLE items RENAME extra TO hidden');
$source->query('UPDATE items SET extra = 1 WHERE id = 1');
like(
	$_,
	qr/public.items.*has no column "?extra.*resume_stream/,
	'a column that a target has lost stops it, with the cure'
) for wait_for_state($source, 'stopped');
on_each(\@targets, 'ALTER TABLE items RENAME hidden TO extra');
$source->query(q{SELECT tandem.resume_stream('s')});
catch_up($source);
each_is(\@targets, 'TABLE items ORDER BY 1',
	"1|a|1\n2|b|2", 'it goes on once the target has the column');

write_backlog($source,
	q{UPDATE items SET v = 'first'; ALTER TABLE items DROP extra; UPDATE items SET v = 'second'});
catch_up($source);
each_is(\@targets, 'TABLE items ORDER BY 1',
	"1|second\n2|second", 'changes keep their order across a dropped column');

$source->query(q{BEGIN; ALTER TABLE "Other.Items" RENAME TO away; INSERT INTO away VALUES (1); }
	  . q{ALTER TABLE away RENAME TO "Other.Items"; COMMIT});
catch_up($source);
each_is(\@targets, 'SELECT id FROM "Other.Items"', '1', 'a change under a passing name arrives');

$source->query(
	q{ALTER INDEX "Other.Items_pkey" RENAME TO away_pkey;
	  ALTER TABLE "Other.Items" RENAME TO away; INSERT INTO away VALUES (2)}
);
catch_up($source);
each_is(\@targets, 'SELECT id FROM away ORDER BY 1', "1\n2", 'a table is renamed with its rows');
$source->query(q{INSERT INTO away VALUES (3)});
catch_up($source);
$source->query(q{ALTER TABLE away RENAME TO "Other.Items"; INSERT INTO "Other.Items" VALUES (4)});
catch_up($source);
each_is(
	\@targets, 'SELECT id FROM "Other.Items" ORDER BY 1',
	"1\n2\n3\n4", 'and so it is when it gets its old name back');
each_is(\@targets, q{SELECT to_regclass('away')}, '', 'no table is left under the other name');
is($source->query('SELECT count(*) FROM tandem.jobs'), 2, 'none of that has needed a resync');

# One destination waits out a rule's delay while more goes by than the capture can keep for it.
$targets[0]->query(q{ALTER TABLE items ADD CONSTRAINT picky CHECK (v <> 'bad')});
$source->query(<<'SQL');
SELECT tandem.set_batching('s', max_bytes => '1 MB'),
  tandem.on_error('s', 'retry', delay => '1 hour');
INSERT INTO items VALUES (3, 'bad');
SQL
$source->wait_for(q{SELECT state = 'retrying' FROM tandem.destinations WHERE target = 'set'});
$source->query(
	join ';',
	map { "INSERT INTO bulk VALUES ($_, repeat('x', 500000)); INSERT INTO items VALUES (10 + $_)" }
	  1 .. 20);
$source->query(q{SELECT tandem.catch_up('s', 'row')});
same_data(
	$source, $targets[1],
	rows_only => 1,
	name => 'a retrying destination does not hold up another');
$targets[0]->query('ALTER TABLE items DROP CONSTRAINT picky');
$source->query(q{SELECT tandem.resume_stream('s')});
catch_up($source);
same_data($source, $targets[0], rows_only => 1, name => '... and gets everything afterwards');

done_testing();
