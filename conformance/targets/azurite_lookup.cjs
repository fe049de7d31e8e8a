// Azurite's database uses an index only for the first term of a query, which is the account, and
// so reads all blobs for each request. This puts the blob's name first. The answers are the same.
try {
  const azurite = require("fs").realpathSync(process.argv[1]);
  const results = require("module").createRequire(azurite)("lokijs").Resultset.prototype;
  const { $and } = results;

  results.$and = function (terms) {
    const named = terms.find((term) => typeof (term.blobName ?? term.name) === "string");
    return $and.call(this, named ? [named, ...terms] : terms);
  };
} catch (error) {
  if (error.code !== "MODULE_NOT_FOUND") throw error; // a release with another database
}
