/*-------------------------------------------------------------------------
 * hash_tree.c
 *	  Find the partition trees that divide their rows differently on two nodes.
 *
 * Each node describes what the hash of a partition key depends on, as a signature.  A
 * partitioned table is the root of a hash tree if the two signatures differ.  See hash_tree.h
 * for what follows from that.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"

#include "base/sorted.h"
#include "base/text.h"
#include "node/hash_tree.h"
#include "node/preflight_internal.h"
#include "node/types.h"

/*
 * This finds those of the tables $1 and their ancestors that are partitioned by a hash that is
 * not the same in every database, and lists them from the top down.  A key of another strategy
 * counts if it calls a hash function.  The columns are the fields of HashedTable.
 *
 * "up" has the ancestors, and "hashed" those that hash.  "used" has the types in their keys,
 * "inputs" what the hashes of those types depend on, and "down" the descendants.
 *
 * Expressions and bounds are read from their node trees.  The functions that print them would
 * lock the tables, and would see the present instead of the snapshot.  Types that stand for
 * rows of the system catalogs get a signature that equals no other.
 */
static const char hashed_sql[] =
	"WITH RECURSIVE up(position, oid, depth) AS ("
	"  SELECT position - 1, oid, 0 FROM unnest($1::oid[]) WITH ORDINALITY w(oid, position)"
	"  UNION ALL"
	"  SELECT position, inhparent, depth + 1 FROM up JOIN pg_inherits ON inhrelid = up.oid),"
	" hashed AS (SELECT * FROM pg_partitioned_table WHERE partrelid IN (SELECT oid FROM up)"
	"  AND (partstrat = 'h' OR EXISTS ("
	"   SELECT FROM regexp_matches(partexprs::text, ':funcid (\\d+)', 'g') m"
	"    JOIN pg_proc p ON p.oid = m[1]::oid WHERE proname ~ 'hash'))),"
	" used(root, type) AS ("
	"  SELECT partrelid, type FROM hashed, LATERAL ("
	"   SELECT atttypid FROM pg_attribute WHERE attrelid = partrelid AND attnum = ANY (partattrs)"
	"   UNION SELECT m[1]::oid"
	"    FROM regexp_matches(partexprs::text, ':\\w*type(?:id)? (\\d+)', 'g') m) k(type)"
	"  UNION SELECT root, part FROM used JOIN pg_type t ON t.oid = type, " TYPE_PARTS_SQL "),"
	" inputs(root, by_oid, input) AS ("
	"  SELECT root, true, e.oid || ' ' || enumlabel FROM used JOIN pg_enum e ON enumtypid = type"
	"  UNION SELECT root, true, typtype::text FROM used JOIN pg_type t ON t.oid = type"
	"   WHERE typtype = 'e'"
	"  UNION SELECT root, true, concat(random(), clock_timestamp())"
	"   FROM used JOIN pg_type t ON t.oid = type"
	"   WHERE typnamespace = 'pg_catalog'::regnamespace AND typname ~ '^(reg|aclitem$)'"
	"  UNION SELECT root, false, getdatabaseencoding() || hashtext('byte order')"
	"   FROM used JOIN pg_type t ON t.oid = type WHERE typcategory = 'S' OR typname = 'jsonb'"
	"  UNION SELECT partrelid, false, concat_ws(' ', collname, collversion) FROM hashed"
	"   JOIN pg_collation l ON l.oid = ANY (partcollation) WHERE NOT collisdeterministic),"
	" down(root, oid) AS (SELECT DISTINCT root, root FROM inputs"
	"  UNION ALL SELECT root, inhrelid FROM down JOIN pg_inherits ON inhparent = down.oid)"
	" SELECT root, signature, by_oid, coalesce(("
	"   SELECT sum(largest / modulus) = max(largest) FROM ("
	"    SELECT m[1]::int, max(m[1]::int) OVER () FROM pg_inherits"
	"     JOIN pg_class c ON c.oid = inhrelid,"
	"     regexp_matches(relpartbound::text, ':modulus ([1-9]\\d*)') m"
	"    WHERE inhparent = root) b(modulus, largest)), true),"
	"  relations, leaves, ARRAY("
	"   SELECT DISTINCT attname FROM pg_partitioned_table JOIN pg_attribute ON attrelid = partrelid"
	"   WHERE partrelid = ANY (relations) AND (attnum = ANY (partattrs)"
	"    OR partexprs::text ~ (':varattno ' || attnum || ' '))), members"
	" FROM (SELECT root, array_agg(input ORDER BY input COLLATE \"C\"), bool_or(by_oid)"
	"   FROM inputs GROUP BY root) i(root, signature, by_oid)"
	"  JOIN (SELECT root, array_agg(oid), count(*) FILTER (WHERE relkind <> 'p')"
	"   FROM down JOIN pg_class USING (oid) GROUP BY root) d(root, relations, leaves) USING (root)"
	"  JOIN (SELECT oid, array_agg(position ORDER BY position), max(depth)"
	"   FROM up GROUP BY oid) u(root, members, height) USING (root)"
	" ORDER BY height DESC, root";

/*
 * Return a HashedTable for each of some tables and their ancestors whose hash depends on the
 * database.  An ancestor comes before its descendants.  The list of tables may have NULLs in
 * it.
 */
List *
hash_trees_describe_ancestors(Remote *remote, List *tables)
{
	List *found = NIL;
	bool any = false;
	PGresult *result;
	ListCell *cell;

	foreach(cell, tables)
	{
		const TableInfo *table = lfirst(cell);

		any |= table != NULL &&
			   (table->is_partition || table->relkind == RELKIND_PARTITIONED_TABLE);
	}
	if (!any)
		return NIL;

	result = remote_query(remote, hashed_sql, 1, tables_oid_array(tables));
	for (int row = 0; row < PQntuples(result); row++)
	{
		HashedTable *hashed = palloc0(sizeof(HashedTable));

		hashed->oid = remote_int(result, row, 0);
		hashed->signature = remote_text(result, row, 1);
		hashed->by_oid = remote_bool(result, row, 2);
		hashed->complete = remote_bool(result, row, 3);
		foreach(cell, array_parse(PQgetvalue(result, row, 4)))
			hashed->relations = lappend_oid(hashed->relations, text_to_int(lfirst(cell)));
		hashed->nleaves = remote_int(result, row, 5);
		hashed->key_columns = array_parse(PQgetvalue(result, row, 6));
		foreach(cell, array_parse(PQgetvalue(result, row, 7)))
			hashed->members = lappend_int(hashed->members, text_to_int(lfirst(cell)));
		found = lappend(found, hashed);
	}
	return found;
}

/* Return the HashedTable in the list that has this OID, or NULL. */
static const HashedTable *
find_hashed_table(List *hashed, Oid oid)
{
	ListCell *cell;

	foreach(cell, hashed)
		if (((HashedTable *) lfirst(cell))->oid == oid)
			return lfirst(cell);
	return NULL;
}

/*
 * Return a HashTree for each of the source's hashed tables that the target does not divide
 * alike, or would not if it were created there.  The trees have no pairs yet, and one may lie
 * within an earlier one.
 */
static List *
find_unlike_trees(Remote *source, Remote *target, List *hashed)
{
	bool same_encoding = strcmp(PQparameterStatus(source->conn, "server_encoding"),
								PQparameterStatus(target->conn, "server_encoding")) == 0;
	List *oids = NIL;
	List *trees = NIL;
	List *roots;
	List *target_roots;
	List *on_target;
	ListCell *cell;

	foreach(cell, hashed)
		oids = lappend_oid(oids, ((HashedTable *) lfirst(cell))->oid);
	roots = tables_describe(source, oids);
	target_roots = tables_describe_by_name(target, roots);
	on_target = hash_trees_describe_ancestors(target, target_roots);

	for (int i = 0; i < list_length(hashed); i++)
	{
		const HashedTable *ours = list_nth(hashed, i);
		TableInfo *target_root = list_nth(target_roots, i);
		const HashedTable *theirs = target_root ? find_hashed_table(on_target, target_root->oid)
												: NULL;
		HashTree *tree;
		bool unlike;

		if (target_root == NULL)
			unlike = ours->by_oid || !same_encoding;
		else
			unlike = theirs != NULL && strcmp(ours->signature, theirs->signature) != 0;
		if (!unlike || list_nth(roots, i) == NULL)
			continue;
		tree = palloc0(sizeof(HashTree));
		tree->source = list_nth(roots, i);
		tree->target = target_root;
		tree->on_source = ours;
		tree->complete = ours->complete || (theirs != NULL && theirs->complete);
		trees = lappend(trees, tree);
	}
	return trees;
}

/*
 * Make the error for a partition that is selected without the rest of its tree.  No statement
 * on the target could tell that partition's rows from the others.
 */
static Finding *
partial_tree_error(const Preflight *preflight, const HashTree *tree, const TablePair *pair)
{
	return finding_make(
		ERRCODE_FEATURE_NOT_SUPPORTED, pair->source->name,
		psprintf("table %s cannot be taken without the other partitions of table %s, whose hash"
				 " puts its rows in other partitions on node \"%s\"",
				 pair->source->name, tree->source->name, preflight->target->node->name),
		psprintf("Select all of table %s, or exclude it. None of its partitions may be a foreign"
				 " table, or be mapped to another name.",
				 tree->source->name));
}

/*
 * Find the hash trees among the pairs, whose targets must have been described, and link each
 * tree and its pairs to each other.  The pairs of a tree that is not selected whole get an
 * error.
 */
void
hash_trees_find(Preflight *preflight)
{
	List *hashed = hash_trees_describe_ancestors(preflight->source,
												 pairs_tables(preflight->pairs, false));
	ListCell *cell;
	ListCell *member;

	preflight->hash_trees = NIL;
	foreach(cell, preflight->pairs)
		((TablePair *) lfirst(cell))->tree = NULL;
	if (hashed == NIL)
		return;

	foreach(cell, find_unlike_trees(preflight->source, preflight->target, hashed))
	{
		HashTree *tree = lfirst(cell);

		foreach(member, tree->on_source->members)
		{
			TablePair *pair = list_nth(preflight->pairs, lfirst_int(member));

			if (pair->tree == NULL && pair->target_name == NULL)
				tree->pairs = lappend(tree->pairs, pair);
		}

		/* Without a root on the target, the tables that are there stand for themselves. */
		if (tree->pairs == NIL ||
			(tree->target == NULL &&
			 !(preflight->writes && list_member_ptr(pairs_tables(tree->pairs, true), NULL))))
			continue;
		preflight->hash_trees = lappend(preflight->hash_trees, tree);
		foreach(member, tree->pairs)
		{
			TablePair *pair = lfirst(member);

			pair->tree = tree;
			if (pair->target != NULL && tree->target != NULL)
				pair->target->hash_root = tree->target->sql;
			if (pair->error == NULL && list_length(tree->pairs) < tree->on_source->nleaves)
				pair->error = partial_tree_error(preflight, tree, pair);
		}
	}
}

/*
 * Return the patterns "tables" together with the names of the other partitions of their hash
 * trees, as far as "include" and "exclude" select those.  A stream uses this when it resyncs
 * some of its tables.  The source must not be in a transaction.
 */
List *
hash_trees_add_partitions(Remote *source, const NodeInfo *target, List *tables, List *include,
						  List *exclude)
{
	List *named = tables_select_missing_ok(source, tables, exclude)->tables;
	List *hashed = hash_trees_describe_ancestors(source, named);
	List *relations = NIL;
	List *patterns = list_copy(tables);
	Remote *other;
	ListCell *cell;

	if (hashed == NIL)
		return tables;
	other = remote_connect_target(target);
	foreach(cell, find_unlike_trees(source, other, hashed))
		relations = list_concat(relations, ((HashTree *) lfirst(cell))->on_source->relations);
	remote_close(other);

	relations = sorted_oids(relations);
	foreach(cell, tables_select_missing_ok(source, include, exclude)->tables)
		if (sorted_has_oid(relations, ((TableInfo *) lfirst(cell))->oid))
			patterns = lappend(patterns, ((TableInfo *) lfirst(cell))->name);
	return sorted_texts(patterns);
}

/*
 * Return a subquery that reads a root as the union of its partitions, or NULL if none of them
 * is routed.  Routers and masks belong to the partitions, so reading the root itself would
 * bypass them.
 */
static char *
union_of_subsets(const HashTree *tree, const TableInfo *root)
{
	char *names = column_list_sql(table_all_columns(root));
	char *columns = root->ncolumns > 0 ? psprintf(", %s", names) : "";
	List *parts = NIL;
	bool routed = false;
	ListCell *cell;

	foreach(cell, pairs_tables(tree->pairs, false))
	{
		const TableInfo *leaf = lfirst(cell);

		routed |= leaf->subset != NULL;
		parts = lappend(parts, psprintf("SELECT tableoid, ctid, xmin%s FROM %s%s", columns,
										table_from_sql(leaf), table_where_sql(leaf, NULL)));
	}
	return routed ? psprintf("(%s) routed", join_text(parts, " UNION ALL ")) : NULL;
}

/*
 * Add a partition's size to its root's.  A range of pages is read from every partition, so the
 * root has as many pages as the longest of them.
 */
static void
add_leaf_size(TableInfo *root, const TableInfo *leaf)
{
	root->pages = Max(root->pages, leaf->pages);
	root->heap_bytes += leaf->heap_bytes;
	root->toast_bytes += leaf->toast_bytes;
	root->index_bytes += leaf->index_bytes;
	root->tuples = Max(root->tuples, 0) + Max(leaf->tuples, 0);
}

/*
 * Make the pair by which a tree is compared and repaired, which is that of its two roots.  The
 * target must have the root.  If any partition has an error, so does this pair.  The source's
 * root is locked, and so is the target's if the preflight holds a snapshot there.
 */
TablePair *
hash_tree_pair(Preflight *preflight, HashTree *tree)
{
	const TablePair *first = linitial(tree->pairs);
	TablePair *root = palloc(sizeof(TablePair));
	Preflight alone = *preflight;
	ListCell *cell;

	*root = *first;
	root->source = tree->source;
	root->target = tree->target;
	foreach(cell, tree->pairs)
	{
		const TablePair *pair = lfirst(cell);

		if (root->error == NULL)
			root->error = pair->error;
		if (root->error == NULL &&
			!text_lists_equal(sorted_texts(pair->left_out), sorted_texts(first->left_out)))
			root->error = finding_make(
				ERRCODE_FEATURE_NOT_SUPPORTED, root->source->name,
				psprintf("the partitions of table %s do not all send the same columns",
						 root->source->name),
				"Their rows are mixed on the target. Map the whole table, not its partitions.");
	}
	table_apply_mapping(root->source, root->left_out, root->named_key);
	table_apply_mapping(root->target, root->left_out, root->named_key);
	root->source->subset = union_of_subsets(tree, root->source);

	/* Check and lock the roots through a copy of the preflight that has only their pair. */
	alone.pairs = list_make1(root);
	alone.hash_trees = NIL;
	preflight_lock_tables(&alone, false);
	if (preflight->target_snapshot != NULL)
		preflight_lock_tables(&alone, true);
	root->source->tuples = 0;
	foreach(cell, pairs_tables(tree->pairs, false))
		add_leaf_size(root->source, lfirst(cell));
	return root;
}
