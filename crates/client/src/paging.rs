use crate::Result;

/// Joins every page from `token` on. `page` takes a token, and gives that page's entries and the next token.
pub(crate) async fn all<T, Page>(
    mut token: String,
    mut page: impl FnMut(String) -> Page,
) -> Result<Vec<T>>
where
    Page: Future<Output = Result<(Vec<T>, String)>>,
{
    let mut all = Vec::new();
    loop {
        let (entries, next) = page(token).await?;
        all.extend(entries);
        if next.is_empty() {
            return Ok(all);
        }
        token = next;
    }
}
